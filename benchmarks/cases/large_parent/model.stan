// A survey gives the prevalence in each of many areas, which then predicts their deaths.
data {
  int<lower=1> N;
  array[N] int<lower=0> tested;
  array[N] int<lower=0> positive;
  array[N] int<lower=0> deaths;
}
parameters {
  real mu;
  real<lower=0> tau;
  vector[N] log_odds;
  vector[2] beta;
}
model {
  vector[N] prevalence = inv_logit(log_odds);
  mu ~ normal(0, 2);
  tau ~ std_normal();
  log_odds ~ normal(mu, tau);
  positive ~ binomial_logit(tested, log_odds);
  beta ~ normal(0, 3);
  deaths ~ poisson_log(beta[1] + beta[2] * prevalence);
}
