data {
  int<lower=1> N;
  int<lower=1> K;
  int<lower=1> M;
  array[M] int<lower=1, upper=N> person;
  array[M] int<lower=1, upper=K> item;
  array[M] int<lower=0, upper=1> correct;
}
parameters {
  vector[N] ability;
  vector[K] difficulty;
}
model {
  ability ~ std_normal();
  difficulty ~ normal(0, 2);
  correct ~ bernoulli_logit(ability[person] - difficulty[item]);
}
