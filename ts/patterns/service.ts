// What a service is, and the two helpers that make its methods.
import { callback, text, wrongType } from '../common/checks'
import type { CallContext } from '../rpc/call-context'
import type { Sendable } from '../values/sendable'

type Method = { method(request: unknown, context: CallContext): unknown }['method']

type SendableOrStream<T> = T extends AsyncIterable<infer Item> ? AsyncIterable<Sendable<Item>> : Sendable<T>

/** The compiler shows these texts in its errors. */
type CheckedMethod<F> = F extends (request: infer Request, ...rest: never[]) => infer Result
  ? [Request] extends [SendableOrStream<Request>]
    ? [Awaited<Result>] extends [SendableOrStream<Awaited<Result>>]
      ? unknown
      : 'this method returns something that cannot be sent'
    : 'this method takes something that cannot be sent'
  : unknown

/**
 * The methods are a plain object's own properties. One returns a value or a promise of one, or else an async iterable, which is
 * pulled only as fast as the caller reads. A caller that passes an async iterable streams it to the method likewise.
 *
 * A class instance is no service, as its helpers would be exposed: use {@link methodsOf}. The compiler cannot tell an instance from
 * an object whose type is an interface, so pass such an object as `{ ...service }`.
 */
export type Service<S> = { [M in keyof S]: Method & CheckedMethod<S[M]> } & Record<string, Method>

/**
 * The named methods of a class instance, bound to it, as a service. Nothing else of the instance is exposed.
 *
 * @example
 * await RpcServer.listen('0.0.0.0:9000', methodsOf(new Store(), ['get', 'set']))
 */
export function methodsOf<T extends object, Name extends keyof T & string>(
  instance: T,
  names: readonly Name[],
): Pick<T, Name> {
  if (Object(instance) !== instance) throw wrongType('instance', 'an object', instance)
  if (!Array.isArray(names)) throw wrongType('names', 'an array', names)
  const bind = (name: Name) => {
    const method = instance[text('each name', name) as Name]
    if (typeof method !== 'function') throw wrongType(`instance.${name}`, 'a function', method)
    return [name, method.bind(instance)]
  }
  return Object.fromEntries(Array.from(names, bind))
}

/** The part of https://standardschema.dev that `validated` uses. */
export interface StandardSchema {
  readonly '~standard': {
    readonly validate: (value: unknown) => Verdict | Promise<Verdict>
    readonly types?: { readonly input: unknown; readonly output: unknown } | undefined
  }
}

type Verdict = { readonly value: unknown; readonly issues?: undefined } | { readonly issues: readonly Issue[] }

interface Issue {
  readonly message: string
  readonly path?: readonly (PropertyKey | { readonly key: PropertyKey })[] | undefined
}

type TypesOf<Schema extends StandardSchema> = NonNullable<Schema['~standard']['types']>

/** A request can have millions of issues, and a message can quote all of it. These keep the details well within their limit. */
const MOST_ISSUES = 100
const LONGEST_MESSAGE = 1000
const LONGEST_KEY = 50

function detailsOf({ message, path = [] }: Issue): { message: string; path: (string | number)[] } {
  const keys = Array.from(path, (step) => (typeof step === 'object' ? step.key : step))
  return {
    message: message.slice(0, LONGEST_MESSAGE),
    path: keys.map((key) => (typeof key === 'number' ? key : String(key).slice(0, LONGEST_KEY))),
  }
}

function validValueOf(verdict: Verdict): unknown {
  if (!verdict.issues) return verdict.value
  const details = verdict.issues.slice(0, MOST_ISSUES).map(detailsOf)
  const [first] = details.map(({ message, path }) => `: ${[path.join('.'), message].filter(Boolean).join(': ')}`)
  const others = verdict.issues.length > 1 ? ` (and ${verdict.issues.length - 1} more)` : ''
  throw Object.assign(new Error(`the request is invalid${first ?? ''}${others}`), { code: 'ERR_INVALID', details })
}

/**
 * Checks the request with any Standard Schema library (zod, valibot, arktype) before `method` runs. The caller's request has
 * the schema's input type. A bad one rejects with ERR_REMOTE, whose cause has the code ERR_INVALID and, as `details`, the
 * `message` and `path` of its first 100 issues. The method may stream.
 *
 * @example
 * const service = { greet: validated(z.object({ name: z.string() }), ({ name }) => `hello, ${name}`) }
 */
export function validated<Schema extends StandardSchema, Result>(
  schema: Schema,
  method: (request: TypesOf<Schema>['output'], context: CallContext) => Result,
): (request: TypesOf<Schema>['input'], context: CallContext) => Result | Promise<Awaited<Result>> {
  const standard = schema?.['~standard']
  if (typeof standard?.validate !== 'function')
    throw wrongType('schema', 'a Standard Schema, such as zod makes', schema)
  callback('method', method ?? null)
  return function (this: unknown, request, context) {
    const run = (verdict: Verdict) => method.call(this, validValueOf(verdict), context)
    const verdict = standard.validate(request)
    return 'then' in verdict ? (verdict.then(run) as Promise<Awaited<Result>>) : run(verdict)
  }
}
