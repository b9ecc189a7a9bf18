// Monitors calibrate a pollution model, whose output enters a disease map with an effect for each area.
data {
  int<lower=1> M;
  vector[M] modelled_at_monitor;
  vector[M] measured;
  int<lower=1> N;
  vector[N] modelled;
  vector[N] log_expected;
  array[N] int<lower=0> cases;
}
parameters {
  vector[2] line;
  real<lower=0> sigma;
  vector[2] beta;
  real<lower=0> tau;
  vector[N] z;
}
model {
  vector[N] exposure = line[1] + line[2] * modelled;
  line ~ normal(0, 2);
  sigma ~ exponential(1);
  measured ~ normal(line[1] + line[2] * modelled_at_monitor, sigma);
  beta ~ std_normal();
  tau ~ normal(0, 0.5);
  z ~ std_normal();
  cases ~ poisson_log(log_expected + beta[1] + beta[2] * exposure + tau * z);
}
