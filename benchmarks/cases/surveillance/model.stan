// Weekly counts in a few districts. Each week's risk starts from the last one's, and never revises it.
data {
  int<lower=1> T;
  int<lower=1> n;
  vector[n] density;
  array[T, n] int<lower=0> count;
}
parameters {
  vector[T] a;
  vector[T] theta;
}
model {
  a ~ normal(0, 0.5);
  theta[1] ~ normal(0, 0.4);
  for (t in 2:T) {
    theta[t] ~ normal(0.9 * theta[t - 1], 0.4);
  }
  for (t in 1:T) {
    count[t] ~ poisson_log(1 + theta[t] + a[t] * density);
  }
}
