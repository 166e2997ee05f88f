/** Answers each line with its number. */
public class Waits {
    public static void main(String[] arguments) {
        java.util.Scanner lines = new java.util.Scanner(System.in);
        for (int number = 1; lines.hasNextLine(); number++) {
            lines.nextLine();
            System.out.println(number);
        }
    }
}
