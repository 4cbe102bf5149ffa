version: 1
patient_key: null
columns:
  sex: {kind: category, why: words that repeat}
  age: {kind: continuous, why: whole numbers with many values, decimals: null, prefix: null, suffix: null, missing: null}
  admitted: {kind: flag, why: yes or no}
  primary: {kind: code, why: spelled like ICD codes}
  procedure: {kind: code, why: named and spelled like ICD codes}
  drug_a: {kind: flag, why: yes or no}
  drug_b: {kind: flag, why: yes or no}
  drug_c: {kind: flag, why: yes or no}
  drug_d: {kind: flag, why: yes or no}
  drug_e: {kind: flag, why: yes or no}
  drug_f: {kind: flag, why: yes or no}
  drug_g: {kind: flag, why: yes or no}
  drug_h: {kind: flag, why: yes or no}
  ward_days: {kind: count, why: whole numbers with few values, decimals: null, prefix: null, suffix: null, missing: null}
  icu_days: {kind: count, why: whole numbers with few values, decimals: null, prefix: null, suffix: null, missing: null}
  total_days: {kind: count, why: whole numbers with few values, decimals: null, prefix: null, suffix: null, missing: null}
  first_ward: {kind: category, why: words that repeat}
  last_ward: {kind: category, why: words that repeat}
  billed: {kind: continuous, why: numbers with fractions, decimals: null, prefix: null, suffix: null, missing: null}
  paid: {kind: continuous, why: numbers with fractions, decimals: null, prefix: null, suffix: null, missing: null}
  weight: {kind: continuous, why: numbers with fractions, decimals: null, prefix: null, suffix: null, missing: null}
  payer_public: {kind: flag, why: yes or no}
  payer_private: {kind: flag, why: yes or no}
  payer_self: {kind: flag, why: yes or no}
  payer_other: {kind: flag, why: yes or no}
rules:
- rule: sum
  why: found in the data
  column: total_days
  of: [ward_days, icu_days]
- rule: one_hot
  why: found in the data
  columns: [payer_public, payer_private, payer_self, payer_other]
  or_none: false
- rule: order
  why: found in the data
  columns: [paid, billed]
find_rules: null
visits: null
