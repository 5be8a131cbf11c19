// A service's methods, as all of a server's connections share them.
import { isPlainObject, wrongType } from '../common/checks'
import { rangeError } from '../common/errors'
import { encode } from '../values/message'
import type { CallContext } from './call-context'
import { type CallCounts, noCalls } from './call-counts'
import { ReplySize } from './reply-budget'
import { Strays } from './strays'
import { MAX_METHODS } from './wire'

export interface BoundMethod {
  readonly id: number
  readonly name: string
  readonly run: (request: unknown, context: CallContext) => unknown
  /** It is an async generator. Any other function has to be run to show whether it streams. */
  readonly surelyStreams: boolean
  readonly replySize: ReplySize
  readonly counts: CallCounts
}

export interface MethodTable {
  readonly methods: readonly BoundMethod[]
  /** The methods' names, encoded. */
  readonly names: Uint8Array
  readonly strays: Strays
}

export function methodTableOf(service: unknown): MethodTable {
  if (!isPlainObject(service))
    throw wrongType('service', "a plain object of methods (for a class's, use `methodsOf(instance, names)`)", service)
  const entries = Object.entries(service)
  if (entries.length > MAX_METHODS) throw rangeError(`a service may have ${MAX_METHODS} methods, not ${entries.length}`)
  const methods = entries.map(([name, method], id) => {
    if (typeof method !== 'function') throw wrongType(`service.${name}`, 'a function', method)
    // A bound generator keeps this tag, though `util.types` no longer knows it.
    const surelyStreams = Reflect.get(method, Symbol.toStringTag) === 'AsyncGeneratorFunction'
    return { id, name, run: method.bind(service), surelyStreams, replySize: new ReplySize(), counts: noCalls() }
  })
  return { methods, names: encode(Object.keys(service)), strays: new Strays() }
}
