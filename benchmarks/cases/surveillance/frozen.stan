data {
  int<lower=1> n;
  vector[n] density;
  array[n] int<lower=0> count_t;
}
parameters {
  real a_t;
  real theta_t;
  real theta_prev;
}
model {
  a_t ~ normal(0, 0.5);
  theta_t ~ normal(0.9 * theta_prev, 0.4);
  count_t ~ poisson_log(1 + theta_t + a_t * density);
}
