//! What the upstream says of its own commands: where their keys stand, and what they may do.

use std::collections::HashMap;

use foldhash::fast::RandomState;
use smallvec::SmallVec;

use crate::resp::{Args, Raw};
use crate::value::parse_integer;

/// They change a connection in a way that no other client may inherit, and that we cannot serve.
const NEVER: &[&str] = &["monitor", "sync", "psync", "replconf", "asking", "script|debug"];
/// They reach past the keys that they name, though Redis does not flag them as administrative.
const ALSO_RESTRICTED: &[&str] = &["migrate", "swapdb", "acl", "module", "restore-asking"];

#[derive(Default)]
pub struct Specs(HashMap<Vec<u8>, Spec, RandomState>);

pub struct Spec {
    /// In lower case, as `config|set` for a subcommand.
    pub name: String,
    pub arity: i32,
    pub writes: bool,
    pub only_reads: bool,
    /// It would stop or reconfigure the server, and `allow` does not list it.
    pub is_refused: bool,
    pub is_administrative: bool,
    /// A cluster needs it on every master.
    pub is_broadcast: bool,
    /// It touches no keys and tells nothing of them.
    pub is_harmless: bool,
    blocks: bool,
    keys: Vec<KeySpec>,
    pub subcommands: Specs,
}

struct KeySpec {
    begin: Begin,
    find: Find,
    /// A shard channel, which has a slot but is no key.
    is_channel: bool,
}

enum Begin {
    Index(usize),
    /// After this word, searched for from here; backwards if that is negative.
    Keyword(String, i64),
}

enum Find {
    /// `last` counts from the beginning, or if negative from the end of `1 / share` of the words.
    Range {
        last: i64,
        step: usize,
        share: usize,
    },
    Counted {
        count_at: usize,
        first: usize,
        step: usize,
    },
}

impl Specs {
    /// Takes the reply to COMMAND.
    pub fn parse(commands: Raw, allow: &[String]) -> Specs {
        let entry = |command: Raw| {
            let spec = Spec::parse(command, allow);
            (spec.name.rsplit('|').next().unwrap_or_default().into(), spec)
        };
        Specs(commands.items().map(entry).collect())
    }

    pub fn find(&self, name: &[u8]) -> Option<&Spec> {
        let lower: SmallVec<[u8; 32]> = name.iter().take(128).map(u8::to_ascii_lowercase).collect();
        self.0.get(&lower[..])
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Spec {
    fn parse(command: Raw, allow: &[String]) -> Spec {
        let (name, flags, categories) =
            (command.item(0).text().to_lowercase(), command.item(2), command.item(6));
        let family = name.split('|').next().unwrap_or_default();
        let is_among = |names: &[&str]| names.contains(&name.as_str()) || names.contains(&family);
        let allowed: Vec<_> = allow
            .iter()
            .map(|it| it.split_whitespace().collect::<Vec<_>>().join("|").to_lowercase())
            .collect();
        let is_allowed = is_among(&allowed.iter().map(String::as_str).collect::<Vec<_>>());
        let is_administrative = flags.contains("admin") || is_among(ALSO_RESTRICTED);
        let tips = command.item(7);
        Spec {
            arity: command.item(1).integer() as i32,
            writes: flags.contains("write"),
            only_reads: flags.contains("readonly"),
            is_refused: is_among(NEVER) || is_administrative && !is_allowed,
            is_administrative,
            is_broadcast: tips.contains("request_policy:all_shards")
                || tips.contains("request_policy:all_nodes"),
            is_harmless: categories.contains("@pubsub")
                || is_among(&["script|load", "script|exists", "lolwut"]),
            blocks: flags.contains("blocking") || categories.contains("@blocking"),
            keys: key_specs(command, &name),
            subcommands: Specs::parse(command.item(9), allow),
            name,
        }
    }

    pub fn blocks(&self, args: Args) -> bool {
        // A key named "block" only costs its client a connection.
        self.blocks
            && (!self.name.starts_with("xread") || (1..args.count()).any(|at| args.is(at, "block")))
    }

    /// Where its keys stand, or with `channels` everything that has a slot.
    pub fn key_positions(&self, args: Args, channels: bool) -> SmallVec<[usize; 4]> {
        let specs = self.keys.iter().filter(|spec| channels || !spec.is_channel);
        let mut positions: SmallVec<_> =
            specs.filter_map(|spec| spec.positions(args)).flatten().collect();
        // The specifications leave out SORT's destination, and find only the first of several.
        if self.name == "sort" || self.name.starts_with("georadius") {
            positions.extend(
                (3..args.count())
                    .filter(|&at| args.is(at - 1, "store") || args.is(at - 1, "storedist")),
            );
        }
        positions
    }
}

fn key_specs(command: Raw, name: &str) -> Vec<KeySpec> {
    let specified: Vec<_> = command.item(8).items().filter_map(KeySpec::parse).collect();
    let [first, last, step] = [3, 4, 5].map(|at| command.item(at).integer());
    let range = |first: i64, last, step: i64| {
        let find = Find::Range { last, step: step.max(1) as usize, share: 1 };
        vec![KeySpec { begin: Begin::Index(first as usize), find, is_channel: false }]
    };
    // Before version 7, and for some modules, there is only a range.
    match command.item(2).contains("movablekeys") {
        _ if !specified.is_empty() => specified,
        true if name.starts_with("eval") => {
            vec![KeySpec {
                begin: Begin::Index(2),
                find: Find::Counted { count_at: 0, first: 1, step: 1 },
                is_channel: false,
            }]
        }
        true => range(1, -1, 1),
        false if first > 0 => range(first, if last < 0 { last } else { last - first }, step),
        false => Vec::new(),
    }
}

impl KeySpec {
    fn parse(spec: Raw) -> Option<KeySpec> {
        let (begin, find) = (spec.field("begin_search"), spec.field("find_keys"));
        let number = |search: Raw, name| search.field("spec").field(name).integer();
        let size = |search, name| number(search, name).max(0) as usize;
        let step = size(find, "keystep").max(1);
        Some(KeySpec {
            begin: match begin.field("type").text() {
                "index" => Begin::Index(size(begin, "index")),
                "keyword" => Begin::Keyword(
                    begin.field("spec").field("keyword").text().into(),
                    number(begin, "startfrom"),
                ),
                _ => return None,
            },
            find: match find.field("type").text() {
                "range" => Find::Range {
                    last: number(find, "lastkey"),
                    step,
                    share: size(find, "limit").max(1),
                },
                "keynum" => Find::Counted {
                    count_at: size(find, "keynumidx"),
                    first: size(find, "firstkey"),
                    step,
                },
                _ => return None,
            },
            is_channel: spec.field("flags").contains("not_key"),
        })
    }

    fn positions(&self, args: Args) -> Option<impl Iterator<Item = usize>> {
        let count = args.count();
        let begin = match &self.begin {
            Begin::Index(index) => *index,
            Begin::Keyword(word, from @ 0..) => {
                1 + (*from as usize..count).find(|&at| args.is(at, word))?
            }
            Begin::Keyword(word, from) => {
                1 + (1..=count.checked_add_signed(*from as isize)?)
                    .rfind(|&at| args.is(at, word))?
            }
        };
        let (first, end, step) = match self.find {
            Find::Range { last: last @ 0.., step, .. } => (begin, begin + last as usize + 1, step),
            Find::Range { last, step, share } => (
                begin,
                (begin + count.checked_sub(begin)? / share + 1)
                    .checked_add_signed(last as isize)?,
                step,
            ),
            Find::Counted { count_at, first, step } => {
                let keys =
                    usize::try_from(parse_integer(args.get(begin + count_at)?).ok()?).ok()?;
                (begin + first, keys.saturating_mul(step).saturating_add(begin + first), step)
            }
        };
        Some((first..end.min(count)).step_by(step))
    }
}
