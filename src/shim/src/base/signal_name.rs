//! Signals as people name them.

use libc::c_int;
use std::fmt;

/// The signals that can be caught and that no fault raises.
const NAMES: &[(&str, c_int)] = &[
    ("hup", libc::SIGHUP),
    ("int", libc::SIGINT),
    ("quit", libc::SIGQUIT),
    ("usr1", libc::SIGUSR1),
    ("usr2", libc::SIGUSR2),
    ("alrm", libc::SIGALRM),
    ("term", libc::SIGTERM),
    ("cont", libc::SIGCONT),
    ("tstp", libc::SIGTSTP),
    ("ttin", libc::SIGTTIN),
    ("ttou", libc::SIGTTOU),
    ("urg", libc::SIGURG),
    ("winch", libc::SIGWINCH),
    ("pwr", libc::SIGPWR),
];

/// A signal that can serve as a trigger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal(pub c_int);

impl Signal {
    /// Reads a name or a number in lower case. `None` turns the trigger off.
    pub fn parse(text: &str) -> Result<Option<Self>, &'static str> {
        let text = text.replace(' ', "");
        let name = text.strip_prefix("sig").unwrap_or(&text);
        if matches!(name, "off" | "none" | "no" | "false" | "0") {
            return Ok(None);
        }
        let realtime = libc::SIGRTMIN()..=libc::SIGRTMAX();
        let relative = |base: c_int, offset: &str| match offset {
            "" => Some(base),
            _ => base.checked_add(offset.parse().ok()?).filter(|number| realtime.contains(number)),
        };
        let number = match name.split_at_checked(5) {
            Some(("rtmin", offset)) => relative(*realtime.start(), offset),
            Some(("rtmax", offset)) => relative(*realtime.end(), offset),
            _ => NAMES
                .iter()
                .find(|(known, _)| *known == name)
                .map(|named| named.1)
                .or(name.parse().ok()),
        };
        number
            .filter(|number| {
                realtime.contains(number) || NAMES.iter().any(|named| named.1 == *number)
            })
            .map(|number| Some(Self(number)))
            .ok_or("off or a usable signal such as USR1 or RTMIN+1")
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match NAMES.iter().find(|(_, number)| *number == self.0) {
            Some((name, _)) => write!(f, "SIG{}", name.to_uppercase()),
            None => write!(f, "SIGRTMIN+{}", self.0 - libc::SIGRTMIN()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signals_are_read_by_name_and_number() {
        for text in ["usr2", "sigusr2", "12"] {
            assert_eq!(Signal::parse(text), Ok(Some(Signal(12))), "{text}");
        }
        for text in ["rtmin+1", "sigrtmin + 1", "35", "rtmax-29"] {
            assert_eq!(Signal::parse(text).unwrap().unwrap().to_string(), "SIGRTMIN+1", "{text}");
        }
    }

    #[test]
    fn signals_that_cannot_serve_are_refused() {
        for text in
            ["kill", "9", "stop", "segv", "32", "65", "rtmin-22", "rtmax+1", "rtmin+2147483647"]
        {
            assert!(Signal::parse(text).is_err(), "{text}");
        }
    }
}
