// Reads the Rust crate's modules, and works out which module each import really comes from.
import { readdirSync, readFileSync } from 'node:fs'
import { join } from 'node:path'

const USE = /^ *(?:pub(?:\(\w+\))? )?use ([^;]+);/gm

/** `a::{b, c::{d as e}}` gives `[['a', 'b'], ['a', 'c', 'd as e']]`. */
function pathsOf(tree) {
  const [paths, prefixes] = [[], [[]]]
  let path = []
  for (const token of `${tree},`.match(/[{},]|[\w*]+(?: as \w+)?/g)) {
    if (token === '{') prefixes.push([...prefixes.at(-1), ...path])
    else if (token !== ',' && token !== '}') path.push(token)
    else if (path.length > 0) paths.push([...prefixes.at(-1), ...path])
    if (token === '}') prefixes.pop()
    if ('{},'.includes(token)) path = []
  }
  return paths
}

function parse(file, source) {
  // In an inline module, `super` is this file. A module of tests may use any layer's helpers.
  const code = source.replace(/\/\/.*|\(in [\w:]+\)/g, '').replace(/^(pub )?mod \w+ \{$.*?^\}/gms, '')
  const uses = [...code.matchAll(USE)].flatMap(([, tree]) =>
    pathsOf(tree).map((path) => ({
      name: path.at(-1).split(' ').at(-1),
      path: path.map((part) => part.split(' ')[0]),
    })),
  )
  const spelledOut = code.replace(USE, '').match(/\b(crate|super|libfabric_sys)(::\w+)+/g) ?? []
  return {
    file,
    name: file.replace(/(^lib|\/mod)?\.rs$/, ''),
    paths: [...uses.map(({ path }) => path), ...spelledOut.map((path) => path.split('::'))],
    imported: new Map(uses.map(({ name, path }) => [name, path])),
    typesWithMethods: [...code.matchAll(/^impl(?:<.*?>)? (\w+)(?:<.*>)? \{/gm)].map(([, type]) => type),
  }
}

export function readCrate(folder) {
  const files = readdirSync(folder, { recursive: true }).filter((file) => file.endsWith('.rs'))
  return crateOf(files.map((file) => [file, readFileSync(join(folder, file), 'utf8')]))
}

/**
 * Takes `[file, source]` pairs. Gives each file with `uses`, the files that define what it imports, and `typesWithMethods`, each
 * as `file::Type`.
 */
export function crateOf(sources) {
  const modules = new Map(sources.map(([file, source]) => parse(file, source)).map((module) => [module.name, module]))

  /** Follows a path through modules and their re-exports. Gives nothing for another crate. */
  function definerOf(module, [first, ...rest], isStart = true) {
    if (first === undefined) return module
    if (first === 'libfabric_sys') return modules.get('fabric')
    const names = { crate: '', super: module.name.replace(/\/?\w+$/, ''), self: module.name }
    const inner = modules.get(names[first] ?? join(module.name, first))
    if (inner) return definerOf(inner, rest, false)
    const reexported = module.imported.get(first)
    if (reexported && reexported[0] !== first) return definerOf(module, [...reexported, ...rest])
    return isStart ? undefined : module
  }

  return [...modules.values()].map((module) => ({
    file: module.file,
    uses: [...new Set(module.paths.flatMap((path) => definerOf(module, path)?.file ?? []))].filter(
      (file) => file !== module.file,
    ),
    typesWithMethods: [...new Set(module.typesWithMethods)].map(
      (type) => `${(definerOf(module, [type]) ?? module).file}::${type}`,
    ),
  }))
}
