//! Showing bytes whose type is not known in the ways that are most likely to mean something.

/// Up to eight bytes as an unsigned integer.
pub(super) fn integer(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

pub(super) fn is_like_address(value: u64) -> bool {
    (1 << 32..1 << 48).contains(&value)
}

/// Up to eight bytes as an integer, and also as a float if they make a plausible one.
pub(super) fn show(bytes: &[u8]) -> String {
    let value = integer(bytes);
    if is_like_address(value) {
        return format!("{value:#x}");
    }
    let signed = match bytes.len() {
        4 => i64::from(value as i32),
        _ => value as i64,
    };
    if let Some(float) = as_f64(value) {
        format!("{signed} ({float:?} as f64)")
    } else if let Some(float) = as_f32(value) {
        format!("{signed} ({float:?} as f32)")
    } else {
        signed.to_string()
    }
}

/// Shows the field that differs between two words of a struct or an array, and gives its offset in them.
pub(super) fn show_field(words: [&[u8]; 2]) -> (usize, [String; 2]) {
    if words.iter().any(|word| word.len() <= 4 || is_one_field(integer(word))) {
        return (0, words.map(show));
    }
    if words[0][..4] == words[1][..4] {
        (4, words.map(|word| show(&word[4..])))
    } else {
        (0, words.map(|word| show(&word[..4])))
    }
}

/// Whether a word is more likely to be an address or an `f64` than two fields of four bytes.
fn is_one_field(word: u64) -> bool {
    let low = word & u64::from(u32::MAX);
    let is_low_half_noise = low >= 1 << 24 && as_f32(low).is_none();
    let is_round = |float: f64| format!("{float:e}").len() <= 10;
    (1 << 44..1 << 47).contains(&word)
        || as_f64(word).is_some_and(|float| is_low_half_noise || is_round(float))
}

fn as_f64(value: u64) -> Option<f64> {
    Some(f64::from_bits(value)).filter(|&float| is_plausible(float))
}

fn as_f32(value: u64) -> Option<f32> {
    Some(f32::from_bits(value.try_into().ok()?)).filter(|&float| is_plausible(float.into()))
}

/// An integer that is read as a float is nearly always tiny, huge or not a number.
fn is_plausible(float: f64) -> bool {
    (1e-20..1e20).contains(&float.abs())
}
