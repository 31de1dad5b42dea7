//! A statement from the configuration, cut at its `:name` placeholders.

use std::ops::Range;

use sqlparser::ast::Ident;
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Location, Token, Tokenizer};

use super::catalog::Name;
use super::dialect::Dialect;

#[derive(Clone)]
pub struct Template {
    pub dialect: Dialect,
    /// With no semicolon or comment at its end, so that it can be nested.
    pub text: String,
    /// All but white space and comments. A `:name` is one [`Token::Placeholder`].
    tokens: Vec<(Token, Range<usize>)>,
}

impl Template {
    pub fn parse(dialect: Dialect, sql: &str) -> Result<Template, String> {
        let all = Tokenizer::new(dialect.grammar(), sql).tokenize_with_location();
        let mut cursor = Cursor { rest: sql, at: Location::new(1, 1) };
        let mut tokens: Vec<(Token, Range<usize>)> = Vec::new();
        for token in all.map_err(|error| error.to_string())? {
            let mut offset = |location| sql.len() - cursor.advance_to(location);
            let span = offset(token.span.start)..offset(token.span.end);
            match (token.token, &tokens[..]) {
                (Token::Whitespace(_), _) => {}
                (Token::Placeholder(marker), _) => {
                    return Err(format!("write placeholders as :name, not as {marker}"));
                }
                // SQLite would take it for a parameter, and bind NULL.
                (Token::AtSign, _) if dialect == Dialect::Sqlite => {
                    return Err("write placeholders as :name, not as @name".into());
                }
                (Token::Word(word), [before @ .., (Token::Colon, colon)])
                    if word.quote_style.is_none()
                        && colon.end == span.start
                        && !ends_slice_bound(before, colon.start) =>
                {
                    let span = colon.start..span.end;
                    tokens.pop();
                    tokens.push((Token::Placeholder(word.value), span));
                }
                (token, _) => tokens.push((token, span)),
            }
        }
        while tokens.pop_if(|(token, _)| *token == Token::SemiColon).is_some() {}
        if tokens.iter().any(|(token, _)| *token == Token::SemiColon) {
            return Err("this must be a single statement".into());
        }
        let end = tokens.last().ok_or("the statement is empty")?.1.end;
        Ok(Template { dialect, text: sql[..end].into(), tokens })
    }

    /// Each use of a placeholder, with where it stands in `text`.
    pub fn holes(&self) -> impl Iterator<Item = (&str, Range<usize>)> {
        self.tokens.iter().filter_map(|(token, span)| match token {
            Token::Placeholder(name) => Some((name.as_str(), span.clone())),
            _ => None,
        })
    }

    pub fn words(&self) -> impl Iterator<Item = &str> {
        self.tokens.iter().filter_map(|(token, _)| match token {
            Token::Word(word) => Some(word.value.as_str()),
            _ => None,
        })
    }

    /// Every word that stands before an opening parenthesis.
    pub fn calls(&self) -> Vec<String> {
        let call = |pair: &[(Token, Range<usize>)]| match pair {
            [(Token::Word(word), _), (Token::LParen, _)] => Some(word.value.clone()),
            _ => None,
        };
        self.tokens.windows(2).filter_map(call).collect()
    }

    /// Every word, and every two with a dot between them: whatever might name a table.
    pub fn possible_names(&self) -> Vec<Name> {
        let runs = self.tokens.windows(1).chain(self.tokens.windows(3));
        runs.filter_map(dotted_name).collect()
    }

    pub fn as_name(&self) -> Option<Name> {
        dotted_name(&self.tokens)
    }

    /// The statement's own WHERE clause, without the keyword, up to the end of the text.
    pub fn condition(&self) -> Option<Template> {
        let mut depth = 0;
        let (_, keyword) = self.tokens.iter().find(|(token, _)| {
            depth += i32::from(*token == Token::LParen) - i32::from(*token == Token::RParen);
            depth == 0 && matches!(token, Token::Word(word) if word.keyword == Keyword::WHERE)
        })?;
        Template::parse(self.dialect, &self.text[keyword.end..]).ok()
    }
}

/// In `items[1:n]` the colon is no placeholder.
fn ends_slice_bound(before: &[(Token, Range<usize>)], colon: usize) -> bool {
    let count = |bracket: Token| before.iter().filter(|(token, _)| *token == bracket).count();
    matches!(before.last(), Some((Token::Number(..) | Token::Word(_), span)) if span.end == colon)
        && count(Token::LBracket) > count(Token::RBracket)
}

fn dotted_name(tokens: &[(Token, Range<usize>)]) -> Option<Name> {
    let part = |part: &[(Token, Range<usize>)]| match part {
        [(Token::Word(word), _)] => Some(match word.quote_style {
            Some(_) => Ident::with_quote('"', &word.value),
            None => Ident::new(&word.value),
        }),
        _ => None,
    };
    tokens.split(|(token, _)| *token == Token::Period).map(part).collect::<Option<_>>().map(Name)
}

/// The tokenizer counts lines and characters; slicing needs bytes.
struct Cursor<'a> {
    rest: &'a str,
    at: Location,
}

impl Cursor<'_> {
    /// Returns how many bytes are left.
    fn advance_to(&mut self, location: Location) -> usize {
        let mut chars = self.rest.chars();
        while self.at < location
            && let Some(next) = chars.next()
        {
            self.at = match next {
                '\n' => Location::new(self.at.line + 1, 1),
                _ => Location::new(self.at.line, self.at.column + 1),
            };
        }
        self.rest = chars.as_str();
        self.rest.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holes(dialect: Dialect, sql: &str) -> Vec<String> {
        let template = Template::parse(dialect, sql).unwrap();
        template.holes().map(|(_, span)| template.text[span].to_owned()).collect()
    }

    #[test]
    fn a_colon_in_a_string_comment_cast_or_slice_is_no_placeholder() {
        let sql = "SELECT 'é:a', \"x:b\", $$:c$$, t[1:n], :id::int /* :d */\r\nWHERE a=:key -- :e";
        assert_eq!(holes(Dialect::Postgres, sql), [":id", ":key"]);
        assert_eq!(holes(Dialect::MySql, "SELECT 'a\\':b', `:c`, :value # :d"), [":value"]);
    }

    #[test]
    fn the_text_ends_at_its_last_token() {
        let template = Template::parse(Dialect::Sqlite, "SELECT 1; -- done\n").unwrap();
        assert_eq!(template.text, "SELECT 1");
    }

    #[test]
    fn other_markers_and_second_statements_are_refused() {
        for sql in ["SELECT ?", "SELECT @a", "SELECT $1", "SELECT 1; SELECT 2", " ", "SELECT 'a"] {
            assert!(Template::parse(Dialect::Sqlite, sql).is_err(), "{sql}");
        }
    }
}
