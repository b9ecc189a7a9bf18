data {
  int<lower=1> J;
  int<lower=1> N;
  array[N] int<lower=1, upper=J> child;
  vector[N] age;
  vector[N] weight;
  real bias; // from here on: one draw from the parent
  real noise;
}
parameters {
  vector[2] beta;
  vector<lower=0>[2] tau;
  vector[J] z_level;
  vector[J] z_rate;
}
model {
  beta ~ normal(0, 5);
  tau ~ std_normal();
  z_level ~ std_normal();
  z_rate ~ std_normal();
  weight ~ normal(bias + beta[1] + tau[1] * z_level[child] + (beta[2] + tau[2] * z_rate[child]) .* age, noise);
}
