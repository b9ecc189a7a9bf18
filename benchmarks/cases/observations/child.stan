data {
  int<lower=1> K;
  int<lower=1> N;
  matrix[N, K] x;
  array[N] int<lower=0, upper=1> event;
  vector[K] gamma; // from here on: one draw from the parent
}
transformed data {
  matrix[N, 1] score = to_matrix(x * gamma);
}
parameters {
  vector[2] beta;
}
model {
  beta ~ normal(0, 2);
  event ~ bernoulli_logit_glm(score, beta[1], beta[2:2]);
}
