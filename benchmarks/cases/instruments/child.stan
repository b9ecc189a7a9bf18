data {
  int<lower=1> K;
  int<lower=1> N;
  matrix[N, K] instrument;
  vector[N] age;
  vector[N] outcome;
  vector[K] gamma; // from here on: one draw from the parent
}
transformed data {
  vector[N] predicted = instrument * gamma;
}
parameters {
  vector[3] beta;
  real<lower=0> sigma;
}
model {
  beta ~ normal(0, 2);
  sigma ~ exponential(1);
  outcome ~ normal(beta[1] + beta[2] * predicted + beta[3] * age, sigma);
}
