data {
  int<lower=1> N;
  vector[N] reading;
  array[N] int<lower=0> tested;
  array[N] int<lower=0> dead;
  vector[2] line; // from here on: one draw from the parent
}
transformed data {
  vector[N] dose = line[1] + line[2] * reading;
}
parameters {
  vector[2] beta;
}
model {
  beta ~ normal(0, 3);
  dead ~ binomial_logit(tested, beta[1] + beta[2] * dose);
}
