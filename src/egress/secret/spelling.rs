//! The escapes by which servers write one character: those of URLs, JSON and C, HTML, and mail.

/// Each is the first character of an escape.
pub const ESCAPES: &[u8] = b"%\\&=";
/// How many escapes may be nested, as `%252F` is two.
const DEEPEST: usize = 4;
/// UTF-16 has one between two ASCII characters, and UTF-32 has three.
const MOST_ZEROS: usize = 3;
const LONGEST_ENTITY: usize = 10;

#[rustfmt::skip]
const ENTITIES: [(&str, u8); 39] = [
    ("amp", b'&'), ("lt", b'<'), ("gt", b'>'), ("quot", b'"'), ("apos", b'\''), ("nbsp", b' '), ("tab", b'\t'),
    ("newline", b'\n'), ("excl", b'!'), ("num", b'#'), ("dollar", b'$'), ("percnt", b'%'), ("lpar", b'('),
    ("rpar", b')'), ("ast", b'*'), ("plus", b'+'), ("comma", b','), ("period", b'.'), ("sol", b'/'), ("colon", b':'),
    ("semi", b';'), ("equals", b'='), ("quest", b'?'), ("commat", b'@'), ("lbrack", b'['), ("lsqb", b'['),
    ("bsol", b'\\'), ("rbrack", b']'), ("rsqb", b']'), ("hat", b'^'), ("lowbar", b'_'), ("grave", b'`'),
    ("lbrace", b'{'), ("lcub", b'{'), ("vert", b'|'), ("verbar", b'|'), ("rbrace", b'}'), ("rcub", b'}'),
    ("underbar", b'_'),
];

/// Each character that a text may mean at one place, with where its spelling ends. `%41` is both `%` and `A`.
#[derive(Default)]
pub struct Readings {
    all: [(u8, usize); DEEPEST + 1],
    count: usize,
    /// What follows the text may add another.
    pub is_cut: bool,
}

impl Readings {
    pub fn at(text: &[u8], at: usize) -> Self {
        let mut found = Self::default();
        let mut reader = Reader {
            text,
            at,
            is_in_url: false,
        };
        let mut next = reader.byte();
        while let Ok(character) = next {
            found.all[found.count] = (character, reader.at);
            found.count += 1;
            if found.count > DEEPEST {
                break;
            }
            next = reader.after(character);
        }
        found.is_cut = next == Err(Stop::Cut);
        found
    }

    /// The shortest first.
    pub fn all(&self) -> &[(u8, usize)] {
        &self.all[..self.count]
    }
}

/// Whether an escape can have this for its second byte.
pub fn may_continue_escape(byte: u8) -> bool {
    byte.is_ascii_graphic() || b"\0\r\n ".contains(&byte)
}

#[derive(Clone, Copy, PartialEq)]
enum Stop {
    Cut,
    NoEscape,
}

struct Reader<'a> {
    text: &'a [u8],
    at: usize,
    /// An escape that began with a percent-encoded character has the rest so too.
    is_in_url: bool,
}

impl Reader<'_> {
    fn byte(&mut self) -> Result<u8, Stop> {
        let last = self.at + MOST_ZEROS;
        while self.at <= last {
            let byte = *self.text.get(self.at).ok_or(Stop::Cut)?;
            self.at += 1;
            if byte != 0 {
                return Ok(byte);
            }
        }
        Err(Stop::NoEscape)
    }

    fn character(&mut self) -> Result<u8, Stop> {
        match self.byte()? {
            b'%' if self.is_in_url => self.number(0, 16, 2),
            byte => Ok(byte),
        }
    }

    /// Reads `count` more digits of a number that is `sum` so far.
    fn number(&mut self, mut sum: u32, radix: u32, count: usize) -> Result<u8, Stop> {
        for _ in 0..count {
            sum = sum * radix + digit(self.byte()?, radix)?;
        }
        u8::try_from(sum).or(Err(Stop::NoEscape))
    }

    /// What the escape that begins with `first` stands for.
    fn after(&mut self, first: u8) -> Result<u8, Stop> {
        match first {
            b'%' => {
                self.is_in_url = true;
                self.number(0, 16, 2)
            }
            b'\\' => match self.character()? {
                b'n' => Ok(b'\n'),
                b'r' => Ok(b'\r'),
                b't' => Ok(b'\t'),
                b'x' => self.number(0, 16, 2),
                b'u' => self.number(0, 16, 4),
                high @ (b'0' | b'1') => self.number(digit(high, 8)?, 8, 2),
                other if other.is_ascii_alphanumeric() => Err(Stop::NoEscape),
                other => Ok(other),
            },
            b'=' => match self.character()? {
                end @ (b'\r' | b'\n') => Ok(end),
                high => self.number(digit(high, 16)?, 16, 1),
            },
            b'&' => self.entity(),
            _ => Err(Stop::NoEscape),
        }
    }

    fn entity(&mut self) -> Result<u8, Stop> {
        let mut name = [0; LONGEST_ENTITY];
        for length in 0..LONGEST_ENTITY {
            name[length] = match self.character()? {
                b';' => return entity(&name[..length]).ok_or(Stop::NoEscape),
                part if part == b'#' || part.is_ascii_alphanumeric() => part.to_ascii_lowercase(),
                _ => break,
            };
        }
        Err(Stop::NoEscape)
    }
}

fn digit(byte: u8, radix: u32) -> Result<u32, Stop> {
    char::from(byte).to_digit(radix).ok_or(Stop::NoEscape)
}

fn entity(name: &[u8]) -> Option<u8> {
    let name = str::from_utf8(name).ok()?;
    match (name.strip_prefix("#x"), name.strip_prefix('#')) {
        (Some(digits), _) => u8::from_str_radix(digits, 16).ok(),
        (_, Some(digits)) => digits.parse().ok(),
        _ => ENTITIES.iter().find(|it| it.0 == name).map(|it| it.1),
    }
}
