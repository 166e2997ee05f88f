//! Reads values as people type them, and writes them for people. An error says what was expected.

use std::time::Duration;

/// Drops the spaces, carriage returns and quotes that env files leave around a value.
pub fn unquote(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || "\"'".contains(c))
}

/// A value [`unquote`]d and in lower case.
pub fn clean(text: &str) -> String {
    unquote(text).to_lowercase()
}

/// `1`, `true`, `On`, `no` and so on.
pub fn switch(text: &str) -> Result<bool, &'static str> {
    match clean(text).as_str() {
        "1" | "true" | "on" | "yes" | "y" => Ok(true),
        "0" | "false" | "off" | "no" | "n" => Ok(false),
        _ => Err("1 or 0"),
    }
}

/// A number times its unit's factor.
fn quantity(text: &str, factor: impl Fn(&str) -> Option<f64>) -> Option<f64> {
    let text = clean(text);
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    Some(number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0)? * factor(unit)?)
}

/// A number of bytes. Every unit is a power of 1024.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let factor = |unit: &str| match unit {
        "" | "b" => Some(1.0),
        "k" | "ki" | "kb" | "kib" => Some(1024.0),
        "m" | "mi" | "mb" | "mib" => Some(1024f64.powi(2)),
        "g" | "gi" | "gb" | "gib" => Some(1024f64.powi(3)),
        "t" | "ti" | "tb" | "tib" => Some(1024f64.powi(4)),
        _ => None,
    };
    quantity(text, factor).map(|bytes| bytes as u64).ok_or("a size such as 8M")
}

/// A time from 1 ms to a day. A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let factor = |unit: &str| match unit {
        "ms" | "msec" | "milliseconds" => Some(0.001),
        "" | "s" | "sec" | "secs" | "second" | "seconds" => Some(1.0),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(60.0),
        "h" | "hour" | "hours" => Some(3600.0),
        _ => None,
    };
    let seconds = quantity(text, factor).filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("a time from 1ms to 24h, such as 30s")
}

/// `OLD=NEW`, or several with commas between.
pub fn pairs(text: &str) -> Result<Vec<[String; 2]>, &'static str> {
    let pair = |text: &str| match text.split('=').map(unquote).collect::<Vec<_>>()[..] {
        [old, new] if !old.is_empty() && !new.is_empty() => Some([old.into(), new.into()]),
        _ => None,
    };
    let pairs: Option<_> = unquote(text).trim_end_matches(',').split(',').map(pair).collect();
    pairs.ok_or("OLD=NEW, each a GPU's index or UUID, or several such pairs with commas between")
}

/// Whether Kubernetes has made this variable for a Service whose name starts with ours, as it makes
/// `GPUCKPT_ROUTER_SERVICE_HOST` and `GPUCKPT_PORT_80_TCP`. No setting has either word.
pub fn is_service_link(variable: &str) -> bool {
    variable.split('_').any(|word| ["SERVICE", "PORT"].contains(&word))
}

/// Text from elsewhere, made harmless to a terminal.
pub fn plain(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() })
        .collect()
}

/// A number of bytes, for people.
pub struct Bytes(pub u64);

impl std::fmt::Display for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];
        let power = (self.0.max(1).ilog(1024) as usize).min(UNITS.len() - 1);
        let count = self.0 as f64 / (1u64 << (10 * power)) as f64;
        let decimals = if power == 0 { 0 } else { 2 };
        f.pad(&format!("{count:.decimals$} {}", UNITS[power]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_written_in_the_largest_unit_that_it_fills() {
        let shown = [0, 1023, 1536, 30 << 20, 1 << 30, 1 << 50].map(|size| Bytes(size).to_string());
        assert_eq!(shown, ["0 B", "1023 B", "1.50 KiB", "30.00 MiB", "1.00 GiB", "1024.00 TiB"]);
    }

    #[test]
    fn sizes_are_read_in_every_usual_spelling() {
        for text in ["8M", "8MiB", "8 mb", "8Mi", "\"8M\"\r", " '8192k' ", "8388608", "8.0m"] {
            assert_eq!(size(text), Ok(8 << 20), "{text:?}");
        }
        for text in ["", "M", "-8M", "8 MiBs", "8,5M", "1e9", "inf", "nan"] {
            assert!(size(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn durations_are_read_in_every_usual_spelling() {
        for text in ["90", "90s", "90 Seconds", "1.5m", "90000ms", "'90s'\r"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(90)), "{text:?}");
        }
        for text in ["0", "-1", "25h", "soon", "1m30s", &"9".repeat(400)] {
            assert!(duration(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn pairs_are_read_in_every_usual_spelling() {
        for text in ["0=1,2=3", " 0 = 1, 2=3,\r", "\"0=1\",'2=3'"] {
            assert_eq!(pairs(text).unwrap(), [["0", "1"], ["2", "3"]], "{text:?}");
        }
        for text in ["", "0", "0=", "0=1=2", "0=1,,2=3", "0:1"] {
            assert!(pairs(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn switches_are_read_in_every_usual_spelling() {
        assert_eq!(["1", "true", "On", "\"YES\"\r"].map(switch), [Ok(true); 4]);
        assert_eq!(["0", "False", "off", "no"].map(switch), [Ok(false); 4]);
        assert!(switch("2").is_err());
    }
}
