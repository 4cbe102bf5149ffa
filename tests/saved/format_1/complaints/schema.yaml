version: 1
patient_key: null
columns:
  sex: {kind: category, why: words that repeat}
  cc_fever: {kind: flag, why: yes or no}
  cc_fall: {kind: flag, why: yes or no}
  cc_cough: {kind: flag, why: yes or no}
  cc_rash: {kind: flag, why: yes or no}
  cc_pain: {kind: flag, why: yes or no}
  cc_other: {kind: flag, why: yes or no}
rules:
- rule: one_hot
  why: found in the data
  columns: [cc_fever, cc_fall, cc_cough, cc_rash, cc_pain, cc_other]
  or_none: false
find_rules: null
visits: null
