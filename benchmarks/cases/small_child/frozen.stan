data {
  int<lower=1> N;
  vector[N] reading;
  array[N] int<lower=0> tested;
  array[N] int<lower=0> dead;
}
parameters {
  vector[2] beta;
  vector[2] line;
}
model {
  beta ~ normal(0, 3);
  dead ~ binomial_logit(tested, (beta[1] + beta[2] * line[1]) + (beta[2] * line[2]) * reading);
}
