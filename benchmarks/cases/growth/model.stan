// Repeated readings give a scale's error, which is then fixed in growth curves with two effects for each child.
data {
  int<lower=1> M;
  vector[M] repeated;
  int<lower=1> J;
  int<lower=1> N;
  array[N] int<lower=1, upper=J> child;
  vector[N] age;
  vector[N] weight;
}
parameters {
  real bias;
  real<lower=0> noise;
  vector[2] beta;
  vector<lower=0>[2] tau;
  vector[J] z_level;
  vector[J] z_rate;
}
model {
  bias ~ std_normal();
  noise ~ exponential(1);
  repeated ~ normal(bias, noise);
  beta ~ normal(0, 5);
  tau ~ std_normal();
  z_level ~ std_normal();
  z_rate ~ std_normal();
  weight ~ normal(bias + beta[1] + tau[1] * z_level[child] + (beta[2] + tau[2] * z_rate[child]) .* age, noise);
}
