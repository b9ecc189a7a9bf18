// A validation study gives a risk score, which enters a logistic regression on a large cohort.
data {
  int<lower=1> K;
  int<lower=1> M;
  matrix[M, K] x_validation;
  vector[M] measured;
  int<lower=1> N;
  matrix[N, K] x;
  array[N] int<lower=0, upper=1> event;
}
parameters {
  vector[K] gamma;
  real<lower=0> sigma;
  vector[2] beta;
}
model {
  vector[N] score = x * gamma;
  gamma ~ normal(0, 2);
  sigma ~ exponential(1);
  measured ~ normal(x_validation * gamma, sigma);
  beta ~ normal(0, 2);
  event ~ bernoulli_logit(beta[1] + beta[2] * score);
}
