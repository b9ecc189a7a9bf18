data {
  int<lower=1> M;
  vector[M] signal;
  vector[M] standard;
}
parameters {
  vector[2] line;
  real<lower=0> sigma;
}
model {
  line ~ normal(0, 2);
  sigma ~ exponential(1);
  standard ~ normal(line[1] + line[2] * signal, sigma);
}
