// A questionnaire gives each person's ability, which then predicts their earnings.
data {
  int<lower=1> N;
  int<lower=1> K;
  int<lower=1> M;
  array[M] int<lower=1, upper=N> person;
  array[M] int<lower=1, upper=K> item;
  array[M] int<lower=0, upper=1> correct;
  vector[N] income;
}
parameters {
  vector[N] ability;
  vector[K] difficulty;
  vector[2] beta;
  real<lower=0> sigma;
}
model {
  ability ~ std_normal();
  difficulty ~ normal(0, 2);
  correct ~ bernoulli_logit(ability[person] - difficulty[item]);
  beta ~ normal(0, 3);
  sigma ~ exponential(1);
  income ~ student_t(5, beta[1] + beta[2] * ability, sigma);
}
