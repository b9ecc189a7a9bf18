data {
  int<lower=1> N;
  vector[N] age;
  array[N] int<lower=0> tested;
  array[N] int<lower=0> positive;
  real sensitivity; // from here on: one draw from the parent
  real specificity;
}
parameters {
  vector[2] beta;
}
model {
  beta ~ normal(0, 2);
  positive ~ binomial(tested, 1 - specificity + (sensitivity + specificity - 1) * inv_logit(beta[1] + beta[2] * age));
}
