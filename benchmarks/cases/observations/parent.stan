data {
  int<lower=1> K;
  int<lower=1> M;
  matrix[M, K] x_validation;
  vector[M] measured;
}
parameters {
  vector[K] gamma;
  real<lower=0> sigma;
}
model {
  gamma ~ normal(0, 2);
  sigma ~ exponential(1);
  measured ~ normal(x_validation * gamma, sigma);
}
