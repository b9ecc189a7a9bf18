data {
  int<lower=1> M;
  vector[M] substrate;
  vector[M] rate;
}
parameters {
  real<lower=0> Vmax;
  real<lower=0> Km;
}
model {
  Vmax ~ lognormal(0, 1);
  Km ~ lognormal(1, 1);
  rate ~ lognormal(log(Vmax * substrate ./ (Km + substrate)), 0.2);
}
