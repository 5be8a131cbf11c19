/// What a connection's messages mean. Both ends must name the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pattern {
    /// Whatever the user says.
    #[default]
    Plain,
    Calls,
    Topics,
    /// A peer has sent a code that names no pattern.
    Unknown,
}

impl Pattern {
    pub fn from_code(code: u8) -> Self {
        [Self::Plain, Self::Calls, Self::Topics].get(usize::from(code)).copied().unwrap_or(Self::Unknown)
    }

    /// Names the two ends of a dial that does not match.
    pub(super) fn mismatch(dialler: Self, acceptor: Self) -> String {
        let dialler = match dialler {
            Self::Plain => "a plain connection",
            Self::Calls => "an RpcClient",
            Self::Topics => "a Subscriber",
            Self::Unknown => "the client of an unknown pattern",
        };
        let acceptor = match acceptor {
            Self::Plain => "a plain listener",
            Self::Calls => "an RpcServer",
            Self::Topics => "a Publisher",
            Self::Unknown => "the server of an unknown pattern",
        };
        format!("the caller is {dialler}, and has dialled {acceptor}")
    }
}
