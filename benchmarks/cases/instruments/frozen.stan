data {
  int<lower=1> K;
  int<lower=1> N;
  matrix[N, K] instrument;
  vector[N] age;
  vector[N] outcome;
}
parameters {
  vector[3] beta;
  real<lower=0> sigma;
  vector[K] gamma;
}
model {
  beta ~ normal(0, 2);
  sigma ~ exponential(1);
  outcome ~ normal(beta[1] + instrument * (beta[2] * gamma) + beta[3] * age, sigma);
}
