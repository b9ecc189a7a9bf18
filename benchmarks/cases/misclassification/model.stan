// A test is validated, and then corrects a survey of prevalence by age.
data {
  int<lower=0> detected;
  int<lower=0> cleared;
  int<lower=1> N;
  vector[N] age;
  array[N] int<lower=0> tested;
  array[N] int<lower=0> positive;
}
parameters {
  real<lower=0, upper=1> sensitivity;
  real<lower=0, upper=1> specificity;
  vector[2] beta;
}
model {
  detected ~ binomial(200, sensitivity);
  cleared ~ binomial(400, specificity);
  beta ~ normal(0, 2);
  positive ~ binomial(tested, 1 - specificity + (sensitivity + specificity - 1) * inv_logit(beta[1] + beta[2] * age));
}
