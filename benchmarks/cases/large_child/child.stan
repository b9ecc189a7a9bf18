data {
  int<lower=1> N;
  vector[N] modelled;
  vector[N] log_expected;
  array[N] int<lower=0> cases;
  vector[2] line; // from here on: one draw from the parent
}
transformed data {
  vector[N] exposure = line[1] + line[2] * modelled;
}
parameters {
  vector[2] beta;
  real<lower=0> tau;
  vector[N] z;
}
model {
  beta ~ std_normal();
  tau ~ normal(0, 0.5);
  z ~ std_normal();
  cases ~ poisson_log(log_expected + beta[1] + beta[2] * exposure + tau * z);
}
