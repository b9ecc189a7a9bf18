data {
  int<lower=1> N;
  array[N] int<lower=0> tested;
  array[N] int<lower=0> positive;
}
parameters {
  real mu;
  real<lower=0> tau;
  vector[N] log_odds;
}
model {
  mu ~ normal(0, 2);
  tau ~ std_normal();
  log_odds ~ normal(mu, tau);
  positive ~ binomial_logit(tested, log_odds);
}
