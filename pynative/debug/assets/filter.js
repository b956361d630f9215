"use strict";

// The language of the filter. `Recording.filter` matches ops and scopes in the same way.

const escaped = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

// The source of a regular expression for a pattern with *, ? and [seq], as in Python's fnmatch.
function wildcards(pattern) {
  return pattern.replace(/\[(!?)(.[^\]]*)\]|\*+|./gs, (token, not, members) => {
    if (members) return `[${not ? "^" : ""}${members.replace(/[\\^\]]/g, "\\$&")}]`;
    return token[0] === "*" ? ".*" : token === "?" ? "." : escaped(token);
  });
}

// A name matches as it is written too, so that `blocks[0]` finds itself.
function matcher(before, pattern, after, flags) {
  const compiled = (source) => new RegExp(`${before}(?:${source})${after}`, flags);
  try {
    return compiled(`${escaped(pattern)}|${wildcards(pattern)}`);
  } catch {
    return compiled(escaped(pattern)); // It has a range such as [9-0].
  }
}

// Each takes a term's value and all kinds of calls, and returns a test of one kind.
const FIELDS = {
  op(name) {
    const pattern = matcher("(?:^|\\.)", name.replace("::", "."), "$", "si");
    return (kind) => kind.names.some((each) => pattern.test(each));
  },
  scope(name, kinds) {
    const fromTop = matcher("^", name, "(?:\\.|$)", "s");
    const isPath = kinds.some((kind) => fromTop.test(kind.scope));
    const pattern = isPath ? fromTop : matcher("\\.", name, "(?:\\.|$)", "s");
    return (kind) => pattern.test(kind.scope);
  },
  line(text) {
    // A location is `path:12`, or `Cell In[3], line 12`.
    const split = (location) =>
      `/${location.replaceAll("\\", "/")}`.match(/^\/*(.*?)(?:(?::|, line )(\d+))?$/s).slice(1);
    const [file, line] = split(/^\d+$/.test(text) ? `:${text}` : text.replace(/:$/, ""));
    return (kind) => {
      const [ownFile, ownLine] = split(kind.path);
      return (!line || line === ownLine) && (!file || `/${ownFile}`.endsWith(`/${file}`));
    };
  },
  cast: (row) => (kind) => kind.castRows.includes(Number(row)),
};

// A query is terms that must all hold. Double quotes keep spaces in one, and "" is a quote.
const quoted = (value) => (/[\s"]/.test(value) ? `"${value.replaceAll('"', '""')}"` : value);
const TERM = /(?:(op|line|scope|cast):\s*)?(?:"((?:[^"]|"")*)"|(\S+)|$)/gi;

function parse(query, kinds) {
  return Array.from(query.matchAll(TERM)).flatMap(([text, name, inQuotes, bare]) => {
    const value = bare ?? inQuotes?.replaceAll('""', '"');
    if (!value) return []; // The user is still typing.
    const [field, lower] = [name?.toLowerCase(), value.toLowerCase()];
    const test = field ? FIELDS[field](value, kinds) : (kind) => kind.words.includes(lower);
    return { text, field, value, test };
  });
}
