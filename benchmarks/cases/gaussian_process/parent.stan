data {
  int<lower=1> M;
  array[M] real s;
  vector[M] y;
}
parameters {
  real<lower=0> amplitude;
  real<lower=0> range;
}
model {
  amplitude ~ lognormal(-0.5, 0.3);
  range ~ lognormal(0, 0.3);
  y ~ multi_normal(rep_vector(0, M), add_diag(gp_exponential_cov(s, amplitude, range), 0.05));
}
