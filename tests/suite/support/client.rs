//! A bare RESP client, which shows exactly what the server sent.

use std::fmt;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reply {
    /// With its type's marker.
    Line(char, String),
    Bulk(char, Vec<u8>),
    Nested(char, Vec<Reply>),
    Closed,
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Reply::Line('-', text) => write!(f, "!{text}"),
            Reply::Line('_' | '$' | '*', _) => f.write_str("nil"),
            Reply::Line(_, text) => f.write_str(text),
            Reply::Bulk(_, bytes) => f.write_str(&String::from_utf8_lossy(bytes)),
            Reply::Nested(_, items) => {
                write!(f, "[{}]", items.iter().map(Reply::to_string).collect::<Vec<_>>().join(", "))
            }
            Reply::Closed => f.write_str("closed"),
        }
    }
}

pub struct Client(pub BufReader<TcpStream>);

/// Split at spaces, but not inside single quotes.
fn words(command: &str) -> Vec<&str> {
    let pieces = command.split('\'').enumerate();
    pieces
        .flat_map(|(at, it)| if at % 2 == 1 { vec![it] } else { it.split_whitespace().collect() })
        .collect()
}

impl Client {
    pub fn connect(address: impl ToSocketAddrs) -> Client {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Client(BufReader::new(stream))
    }

    pub fn encode(words: &[impl AsRef<[u8]>]) -> Vec<u8> {
        let mut bytes = format!("*{}\r\n", words.len()).into_bytes();
        for word in words.iter().map(AsRef::as_ref) {
            bytes.extend([format!("${}\r\n", word.len()).as_bytes(), word, b"\r\n"].concat());
        }
        bytes
    }

    pub fn send_raw(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    pub fn send(&mut self, command: &str) {
        self.send_raw(Client::encode(&words(command)));
    }

    pub fn reply(&mut self) -> Reply {
        let mut line = Vec::new();
        match self.0.read_until(b'\n', &mut line) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => panic!("no reply came"),
            Ok(0) | Err(_) => return Reply::Closed,
            Ok(_) => {}
        }
        let text = String::from_utf8_lossy(line[1..].strip_suffix(b"\r\n").unwrap()).into_owned();
        match (char::from(line[0]), text.parse::<usize>()) {
            (marker @ ('$' | '='), Ok(length)) => {
                let mut bytes = vec![0; length + 2];
                self.0.read_exact(&mut bytes).unwrap();
                assert_eq!(bytes.split_off(length), b"\r\n");
                Reply::Bulk(marker, bytes)
            }
            (marker @ ('*' | '~' | '%' | '>'), Ok(count)) => {
                let items = if marker == '%' { count * 2 } else { count };
                Reply::Nested(marker, (0..items).map(|_| self.reply()).collect())
            }
            (marker, _) => Reply::Line(marker, text),
        }
    }

    pub fn call_words(&mut self, words: &[impl AsRef<[u8]>]) -> Reply {
        self.send_raw(Client::encode(words));
        self.reply()
    }

    pub fn call(&mut self, command: &str) -> String {
        self.call_words(&words(command)).to_string()
    }

    pub fn pipeline(&mut self, commands: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
        let encoded: Vec<_> =
            commands.into_iter().map(|it| Client::encode(&words(it.as_ref()))).collect();
        self.send_raw(encoded.concat());
        encoded.iter().map(|_| self.reply().to_string()).collect()
    }

    /// Each line is `command => reply`. An error is written `!CODE some of its text`.
    #[track_caller]
    pub fn expect(&mut self, script: &str) {
        for (command, expected) in steps(script) {
            assert_reply(command, &self.call(command), expected);
        }
    }

    /// As [`Self::expect`], with all the commands sent at once.
    #[track_caller]
    pub fn expect_pipelined(&mut self, script: &str) {
        let replies = self.pipeline(steps(script).map(|step| step.0));
        for ((command, expected), reply) in steps(script).zip(replies) {
            assert_reply(command, &reply, expected);
        }
    }

    /// As [`Self::expect`], until every reply comes from the cache.
    #[track_caller]
    pub fn warm(&mut self, script: &str) {
        super::process::eventually(script, || self.loads_of(script) == 0);
    }

    /// As [`Self::expect`], and counts the keys that it loaded.
    #[track_caller]
    pub fn loads_of(&mut self, script: &str) -> u64 {
        let before = self.stat("db_loads");
        self.expect(script);
        self.stat("db_loads") - before
    }

    /// A number from INFO.
    pub fn stat(&mut self, name: &str) -> u64 {
        let info = self.call("INFO");
        let value = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_else(|| panic!("INFO has no {name}")).parse().unwrap()
    }
}

fn steps(script: &str) -> impl Iterator<Item = (&str, &str)> {
    let lines = script.lines().filter(|line| !line.trim().is_empty());
    lines.map(|line| line.split_once("=>").expect(line)).map(|(a, b)| (a.trim(), b.trim()))
}

#[track_caller]
fn assert_reply(command: &str, reply: &str, expected: &str) {
    let (code, text) = expected.split_once(' ').unwrap_or((expected, ""));
    let is_that_error =
        code.starts_with('!') && reply.starts_with(&format!("{code} ")) && reply.contains(text);
    assert!(
        is_that_error || reply == expected,
        "{command}\n     got: {reply}\nexpected: {expected}"
    );
}
