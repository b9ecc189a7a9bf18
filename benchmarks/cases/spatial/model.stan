// A soil survey gives the range of a smooth field on a map, with which infections in villages are smoothed.
data {
  int<lower=1> M;
  array[M] vector[2] site;
  vector[M] moisture;
  int<lower=1> N;
  array[N] vector[2] village;
  array[N] int<lower=0> infected;
}
parameters {
  real<lower=0> range;
  real level;
  real<lower=0> amplitude;
  vector[N] z;
}
model {
  matrix[N, N] L = cholesky_decompose(add_diag(gp_exp_quad_cov(village, 1, range), 0.05));
  range ~ lognormal(0, 0.3);
  moisture ~ multi_normal(rep_vector(0, M), add_diag(gp_exp_quad_cov(site, 1, range), 0.2));
  level ~ normal(0, 2);
  amplitude ~ lognormal(-0.5, 0.3);
  z ~ std_normal();
  infected ~ binomial_logit(15, level + amplitude * (L * z));
}
