data {
  real y;
  vector[3] z;
}
parameters {
  real phi;
  real<lower=0> theta;
}
model {
  phi ~ normal(0, 1);
  theta ~ normal(0, 1);
  y ~ normal(phi, 1);
  z ~ normal(phi + theta, 1);
}
