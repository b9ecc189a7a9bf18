data {
  int<lower=1> M;
  vector[M] days_ill;
  array[M] int<lower=0> secondary;
}
parameters {
  real<lower=0> contact;
  real<lower=0> recovery;
}
model {
  contact ~ lognormal(-1, 1);
  recovery ~ lognormal(-1.5, 1);
  days_ill ~ exponential(recovery);
  secondary ~ poisson(contact * days_ill);
}
