// An assay is calibrated, and then gives the doses of a small dose-response study.
data {
  int<lower=1> M;
  vector[M] signal;
  vector[M] standard;
  int<lower=1> N;
  vector[N] reading;
  array[N] int<lower=0> tested;
  array[N] int<lower=0> dead;
}
parameters {
  vector[2] line;
  real<lower=0> sigma;
  vector[2] beta;
}
model {
  vector[N] dose = line[1] + line[2] * reading;
  line ~ normal(0, 2);
  sigma ~ exponential(1);
  standard ~ normal(line[1] + line[2] * signal, sigma);
  beta ~ normal(0, 3);
  dead ~ binomial_logit(tested, beta[1] + beta[2] * dose);
}
