data {
  int<lower=1> N;
  array[N] real t;
  array[N] int<lower=0> count;
  real<lower=0> amplitude; // from here on: one draw from the parent
  real<lower=0> range;
}
transformed data {
  matrix[N, N] L = cholesky_decompose(gp_exponential_cov(t, amplitude, range));
}
parameters {
  real level;
  vector[N] z;
}
model {
  level ~ normal(0, 2);
  z ~ std_normal();
  count ~ poisson_log(level + L * z);
}
