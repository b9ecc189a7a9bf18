data {
  int<lower=1> N;
  vector[N] income;
  vector[N] ability; // from here on: one draw from the parent
}
parameters {
  vector[2] beta;
  real<lower=0> sigma;
}
model {
  beta ~ normal(0, 3);
  sigma ~ exponential(1);
  income ~ student_t(5, beta[1] + beta[2] * ability, sigma);
}
