data {
  int<lower=1> N;
  vector[N] age;
  array[N] int<lower=0> tested;
  array[N] int<lower=0> positive;
}
parameters {
  vector[2] beta;
  real sensitivity;
  real specificity;
}
model {
  beta ~ normal(0, 2);
  positive ~ binomial(tested, 1 - specificity + (sensitivity + specificity - 1) * inv_logit(beta[1] + beta[2] * age));
}
