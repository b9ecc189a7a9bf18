data {
  int<lower=0> detected;
  int<lower=0> cleared;
}
parameters {
  real<lower=0, upper=1> sensitivity;
  real<lower=0, upper=1> specificity;
}
model {
  detected ~ binomial(200, sensitivity);
  cleared ~ binomial(400, specificity);
}
