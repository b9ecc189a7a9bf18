data {
  int<lower=1> M;
  vector[M] repeated;
}
parameters {
  real bias;
  real<lower=0> noise;
}
model {
  bias ~ std_normal();
  noise ~ exponential(1);
  repeated ~ normal(bias, noise);
}
