data {
  int<lower=1> N;
  array[N] int<lower=0> deaths;
  vector[N] log_odds; // from here on: one draw from the parent
}
transformed data {
  vector[N] prevalence = inv_logit(log_odds);
}
parameters {
  vector[2] beta;
}
model {
  beta ~ normal(0, 3);
  deaths ~ poisson_log(beta[1] + beta[2] * prevalence);
}
