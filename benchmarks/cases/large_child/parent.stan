data {
  int<lower=1> M;
  vector[M] modelled_at_monitor;
  vector[M] measured;
}
parameters {
  vector[2] line;
  real<lower=0> sigma;
}
model {
  line ~ normal(0, 2);
  sigma ~ exponential(1);
  measured ~ normal(line[1] + line[2] * modelled_at_monitor, sigma);
}
