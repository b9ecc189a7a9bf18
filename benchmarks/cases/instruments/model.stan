// Instruments predict an exposure in a large registry, and the prediction enters a regression for the outcome.
data {
  int<lower=1> K;
  int<lower=1> N;
  matrix[N, K] instrument;
  vector[N] exposure;
  vector[N] age;
  vector[N] outcome;
}
parameters {
  vector[K] gamma;
  real<lower=0> spread;
  vector[3] beta;
  real<lower=0> sigma;
}
model {
  vector[N] predicted = instrument * gamma;
  gamma ~ std_normal();
  spread ~ exponential(1);
  exposure ~ normal(instrument * gamma, spread);
  beta ~ normal(0, 2);
  sigma ~ exponential(1);
  outcome ~ normal(beta[1] + beta[2] * predicted + beta[3] * age, sigma);
}
