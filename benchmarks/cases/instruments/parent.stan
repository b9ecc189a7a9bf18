data {
  int<lower=1> K;
  int<lower=1> N;
  matrix[N, K] instrument;
  vector[N] exposure;
}
parameters {
  vector[K] gamma;
  real<lower=0> spread;
}
model {
  gamma ~ std_normal();
  spread ~ exponential(1);
  exposure ~ normal(instrument * gamma, spread);
}
