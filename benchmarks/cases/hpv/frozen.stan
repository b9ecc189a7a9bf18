data {
  int<lower=1> N;
  array[N] int<lower=0> ncases;
  vector<lower=0>[N] Npop;
}
transformed data {
  vector[N] log_exposure = log(Npop / 1000);
}
parameters {
  vector[2] theta;
  vector[N] phi;
}
model {
  theta ~ normal(0, sqrt(1000));
  ncases ~ poisson_log(log_exposure + theta[1] + theta[2] * phi);
}
