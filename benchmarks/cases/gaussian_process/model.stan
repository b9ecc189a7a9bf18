// One series gives the kernel of a Gaussian process, and counts elsewhere are smoothed with it.
data {
  int<lower=1> M;
  array[M] real s;
  vector[M] y;
  int<lower=1> N;
  array[N] real t;
  array[N] int<lower=0> count;
}
parameters {
  real<lower=0> amplitude;
  real<lower=0> range;
  real level;
  vector[N] z;
}
model {
  matrix[N, N] L = cholesky_decompose(gp_exponential_cov(t, amplitude, range));
  amplitude ~ lognormal(-0.5, 0.3);
  range ~ lognormal(0, 0.3);
  y ~ multi_normal(rep_vector(0, M), add_diag(gp_exponential_cov(s, amplitude, range), 0.05));
  level ~ normal(0, 2);
  z ~ std_normal();
  count ~ poisson_log(level + L * z);
}
