// A stray is a method that keeps running after its caller has given the call up. JavaScript cannot stop one.

const MOST_FOR_CONNECTION = 2 ** 14
/** A client that connects afresh must not get round the bound, and one client alone must not reach this one. */
const MOST_FOR_SERVER = 2 ** 18

/** A stray still holds its request. One with a large request counts as several, so that together they stay within `boundBytes`. */
export function weightOfStray(requestBytes: number, boundBytes: number): number {
  return Math.max(1, Math.ceil((requestBytes * MOST_FOR_CONNECTION) / boundBytes))
}

/** Counts each method's strays, for a server or for one of its connections. */
export class Strays {
  readonly #server: Strays | undefined
  readonly #countByMethod: number[] = []

  constructor(server?: Strays) {
    this.#server = server
  }

  isOverloaded(methodId: number): boolean {
    const count = this.#countByMethod[methodId] ?? 0
    return this.#server ? count >= MOST_FOR_CONNECTION || this.#server.isOverloaded(methodId) : count >= MOST_FOR_SERVER
  }

  add(methodId: number, change: number): void {
    this.#countByMethod[methodId] = (this.#countByMethod[methodId] ?? 0) + change
    this.#server?.add(methodId, change)
  }
}
