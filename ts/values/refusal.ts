// Why a value cannot be written or read, and where in it. The path is gathered as the walk unwinds, so a good value pays nothing.
import { printable } from '../common/printable'

const LONGEST_SHOWN_KEY = 64

export class Refusal {
  /** What follows the path in a sentence, such as "is a function". */
  readonly predicate: string
  readonly isPastLimit: boolean
  /** The outermost comes first. */
  readonly #steps: { container: object; text: string }[] = []

  constructor(predicate: string, isPastLimit = false) {
    this.predicate = predicate
    this.isPastLimit = isPastLimit
  }

  /** Adds a step to the path if the error is a refusal, and returns the error. */
  static within(error: unknown, container: object, text: string): unknown {
    if (error instanceof Refusal) error.#steps.unshift({ container, text })
    return error
  }

  path(root: string, depth = Infinity): string {
    return this.#steps.slice(0, depth).reduce((path, { text }) => path + text, root)
  }

  /** After how many steps the path comes back to a container that it has been in, or -1. */
  get cycleDepth(): number {
    const containers = this.#steps.map(({ container }) => container)
    return containers.findIndex((container, depth) => containers.indexOf(container) < depth)
  }
}

export function propertyStep(key: string): string {
  const shown = key.length > LONGEST_SHOWN_KEY ? `${key.slice(0, LONGEST_SHOWN_KEY)}…` : key
  return /^[a-z_$][\w$]*$/i.test(shown) ? `.${shown}` : `[${printable(JSON.stringify(shown))}]`
}

/** A Map's keys may be anything, so the items of a Map or a Set go by their place in it. */
export function collectionStep(isMap: boolean, itemIndex: number): string {
  return isMap ? `.${itemIndex % 2 === 0 ? 'keys' : 'values'}()[${itemIndex >> 1}]` : `.values()[${itemIndex}]`
}
