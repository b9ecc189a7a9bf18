functions {
  // stanli builds the whole diagonal matrix, which takes memory quadratic in the number of rows.
  matrix cutstan_diag_pre_multiply(vector scales, matrix values) {
    return rep_matrix(scales, cols(values)) .* values;
  }
  matrix cutstan_diag_pre_multiply(row_vector scales, matrix values) {
    return rep_matrix(scales', cols(values)) .* values;
  }
  matrix cutstan_diag_post_multiply(matrix values, vector scales) {
    return values .* rep_matrix(scales', rows(values));
  }
  matrix cutstan_diag_post_multiply(matrix values, row_vector scales) {
    return values .* rep_matrix(scales, rows(values));
  }
}
