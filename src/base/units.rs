//! Sizes and durations, in the spellings of Docker, Kubernetes and systemd.

use std::time::Duration;

use crate::error::{Context, Result, ensure};

const UNITS: [&str; 5] = ["", "K", "M", "G", "T"];

/// Parses `512m`, `512Mi`, `512 MB`, `1.5GiB` or plain bytes. Units are powers of 1024, as in Docker.
pub fn size(text: &str) -> Result<u64> {
    let invalid = || format!("{text:?} is not a size, such as 512m or 2GiB");
    let upper = text.trim().to_ascii_uppercase();
    let unit = upper.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = &upper[..upper.len() - unit.len()];
    let unit = unit.trim_start();
    let unit = unit.strip_suffix('B').unwrap_or(unit);
    let binary = unit.strip_suffix('I').filter(|rest| !rest.is_empty());
    let power = UNITS.iter().position(|&it| it == binary.unwrap_or(unit));
    let (number, power): (f64, _) = number.parse().ok().zip(power).with_context(invalid)?;
    let bytes = number * (1u64 << (10 * power)) as f64;
    ensure!((bytes as u64) < i64::MAX as u64, "{text:?} is too large");
    Ok(bytes as u64)
}

/// A [`size`] that a workload could run in. An error calls it `name`.
pub fn memory(text: &str, name: &str) -> Result<u64> {
    let bytes = size(text)?;
    let advice = "is too little memory to run in. Is a unit missing?";
    ensure!(bytes >= 64 << 10, "{name} {advice}");
    Ok(bytes)
}

/// A [`size`] that a filesystem fits in.
pub fn disk(text: &str) -> Result<u64> {
    let bytes = size(text)?;
    ensure!(
        bytes >= 4 << 20,
        "{text} is too small for a disk, which takes 4 MiB. Is a unit missing?"
    );
    Ok(bytes)
}

/// Parses a number of CPUs, such as `1.5`.
pub fn cpus(text: &str) -> Result<f64> {
    let cpus = text.parse().ok().filter(|it| (0.01..=65536.0).contains(it));
    cpus.with_context(|| format!("{text} is not a number of CPUs, from 0.01 up"))
}

/// Parses a list of CPUs or memory nodes below `limit`, such as `0-3,7`. The result is in order.
pub fn indexes(list: &str, limit: usize) -> Result<Vec<usize>> {
    let mut present = vec![false; limit];
    for range in list.split(',').map(str::trim).filter(|it| !it.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let [first, last] = [first, last].map(|it| it.trim().parse().unwrap_or(limit));
        let is_valid = first <= last && last < limit;
        ensure!(is_valid, "{range:?} is not a range below {limit}");
        present[first..=last].fill(true);
    }
    Ok((0..limit).filter(|&index| present[index]).collect())
}

/// A size in the largest unit that divides it.
pub fn show_size(bytes: u64) -> String {
    let divides = |power: &usize| bytes > 0 && bytes.is_multiple_of(1 << (10 * power));
    match (1..UNITS.len()).rfind(divides) {
        Some(power) => format!("{} {}iB", bytes >> (10 * power), UNITS[power]),
        None => format!("{bytes} bytes"),
    }
}

/// Parses `90s`, `1h30m`, `500ms` or plain seconds. It must be positive and at most ten years.
pub fn duration(text: &str) -> Result<Duration> {
    let parsed = match text.trim().parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        // Lower case, because humantime reads `M` as months.
        Err(_) => humantime::parse_duration(&text.trim().to_ascii_lowercase()).ok(),
    };
    parsed
        .filter(|time| !time.is_zero() && time.as_secs() <= 3653 * 86400)
        .with_context(|| format!("{text:?} is not a duration, such as 90s or 1h"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_usual_spellings() {
        let with_units = ["512m", "512M", "512Mi", "512MiB", "512 mb", "0.5g"];
        for text in with_units.into_iter().chain(["536870912", "536870912b"]) {
            assert_eq!(size(text).unwrap(), 512 << 20, "{text}");
        }
        for text in ["", "m", "-1", "5x", "1,5g", "5i", "1e3", "99999999999t"] {
            assert!(size(text).is_err(), "{text}");
        }
        assert_eq!(show_size(3 << 29), "1536 MiB");
    }

    #[test]
    fn a_list_has_numbers_and_ranges() {
        assert_eq!(indexes("7, 0-2,1", 1024).unwrap(), [0, 1, 2, 7]);
        for list in ["3-1", "a", "0-1024", "-1", "1-"] {
            assert!(indexes(list, 1024).is_err(), "{list}");
        }
    }

    #[test]
    fn durations_take_the_usual_spellings() {
        for text in ["90s", "1m30s", "1M 30S", "90", "1.5m", "90000ms"] {
            assert_eq!(duration(text).unwrap(), Duration::from_secs(90), "{text}");
        }
        for text in ["", "0", "-1", "soon", "nan", "inf", "1e18"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
