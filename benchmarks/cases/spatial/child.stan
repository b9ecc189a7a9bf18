data {
  int<lower=1> N;
  array[N] vector[2] village;
  array[N] int<lower=0> infected;
  real range; // from here on: one draw from the parent
}
transformed data {
  matrix[N, N] L = cholesky_decompose(add_diag(gp_exp_quad_cov(village, 1, range), 0.05));
}
parameters {
  real level;
  real<lower=0> amplitude;
  vector[N] z;
}
model {
  level ~ normal(0, 2);
  amplitude ~ lognormal(-0.5, 0.3);
  z ~ std_normal();
  infected ~ binomial_logit(15, level + amplitude * (L * z));
}
