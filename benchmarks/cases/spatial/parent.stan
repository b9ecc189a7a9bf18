data {
  int<lower=1> M;
  array[M] vector[2] site;
  vector[M] moisture;
}
parameters {
  real<lower=0> range;
}
model {
  range ~ lognormal(0, 0.3);
  moisture ~ multi_normal(rep_vector(0, M), add_diag(gp_exp_quad_cov(site, 1, range), 0.2));
}
